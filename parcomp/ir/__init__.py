"""What all ops and functions share: how they are built, checked, read and printed."""
