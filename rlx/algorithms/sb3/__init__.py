"""The adapters for Stable-Baselines3. No other package uses SB3's private names."""
