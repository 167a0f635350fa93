"""Every kernel in plain torch. These run on any device, and the others are checked against them."""
