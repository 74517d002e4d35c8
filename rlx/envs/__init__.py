"""Environment families and the back ends that step them."""
