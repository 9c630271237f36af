"""`make on-time`: requests served on time through kvgate and through its peers."""
