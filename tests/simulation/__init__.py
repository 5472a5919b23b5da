"""The product's state machines in a made-up network with a made-up clock. A seed replays exactly."""
