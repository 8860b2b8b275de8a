"""One file for each way of storing a drafter. `eyrie.models.drafters.plan` tells them apart."""
