"""Note tracking: from a pitch track to note events, in the singer's tuning."""
