"""linmat with the optional libraries that it works beside."""
