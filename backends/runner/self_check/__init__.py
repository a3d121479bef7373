"""At first start, runs each chosen op beside the portable one, and graphs beside eager steps."""
