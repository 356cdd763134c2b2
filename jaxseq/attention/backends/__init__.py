"""The ways to run attention, one file each, and the tiled kernel that two of them share."""
