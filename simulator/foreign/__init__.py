"""What designs from other tools need, beyond locks, descriptors and a finished stream."""
