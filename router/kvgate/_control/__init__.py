"""The control plane: all that the Rust gateway is told about its replicas and its siblings."""
