"""`make l4`: a published L4 benchmark, repeated with and without a gateway."""
