"""Times Weir beside its peers on one metering job."""
