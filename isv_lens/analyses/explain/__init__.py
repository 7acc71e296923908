"""Why a head steers as it does: who reads what it writes, and what is left when they cannot."""
