"""What every model consists of, and what its descriptor and its fitting must offer."""
