"""Forward passes, backward passes and optimiser steps without autograd."""
