"""Each API that the server speaks: its translation onto `Request`, and its `Reply`."""
