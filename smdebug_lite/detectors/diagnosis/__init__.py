"""The default diagnosis: a watched run's vitals go in, and the likeliest cause comes out first."""
