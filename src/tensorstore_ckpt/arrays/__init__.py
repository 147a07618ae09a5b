"""Arrays that are read a part at a time, whatever holds them."""
