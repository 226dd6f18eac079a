"""Each kind of network, and its training, in each library. A process imports only the library that it times."""
