"""The blocked matrix product of one thread, which dense layers and convolutions share."""
