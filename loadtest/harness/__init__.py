"""What the load tests and the test suite share: starting servers, checking replies and writing tables."""
