"""What matching pairs of records show: doubts, statuses, conflicts, and both eyes."""
