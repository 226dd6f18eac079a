"""Each family of network, trained to a result that shows it works. Each file is also a worked example."""
