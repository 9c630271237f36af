"""`make bench`: the CPU, latency and memory that one hop through a gateway costs."""
