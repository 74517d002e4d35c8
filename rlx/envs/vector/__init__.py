"""`VectorEnv`, its implementation for Gymnasium environments, and the pool of workers."""
