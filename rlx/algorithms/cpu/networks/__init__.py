"""Forward passes, backward passes and optimiser steps for SB3's networks, without autograd.

Everything here computes on the memory of torch's own parameters, so SB3's policy always has the
current weights. A forward pass returns its results together with a `backward` function, which
takes the gradient of those results and stores the gradient of the weights.
"""
