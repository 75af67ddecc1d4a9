"""What surrounds `balance_experts`: files of loads and layouts, and the engines' plug-ins."""
