"""The settings: their declarations, the config file and the flags."""
