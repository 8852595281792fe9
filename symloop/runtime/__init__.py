"""Everything that a run does besides deciding its next step: paying, running tools, waiting and saving."""
