"""The tasks that come with rlkit."""
