"""The ``rlkit`` command, and the config pieces that recipes share."""
