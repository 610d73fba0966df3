"""Labels given by predicates, on states and on sets of them."""
