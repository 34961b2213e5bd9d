"""What requests cost: pricing them, putting them in the ledger, and holding them to budgets."""
