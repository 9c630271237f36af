"""The benchmarks. Each module or package here, but `workloads`, is the program of one make target."""
