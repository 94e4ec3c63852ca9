"""The stream benchmark: Kafka, then the meter, then one-minute windows, then Kafka."""
