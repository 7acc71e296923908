"""Sites, operators, storage, statistics, the figures' theme and errors. Nothing here needs a model."""
