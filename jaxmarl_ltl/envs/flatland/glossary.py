"""When each atom is true."""

MEANINGS = {
    "{agent}_waiting": "the train has the status waiting",
    "{agent}_ready_to_depart": "it is ready to depart",
    "{agent}_moving": "it is moving",
    "{agent}_stopped": "it is stopped",
    "{agent}_done": "it has arrived",
    "{agent}_at_{row}_{column}": "it occupies that cell",
    "{agent}_off_map": "it occupies no cell",
    "{agent}_at_target": "it has arrived",
    "{agent}_stopped_by_conflict": "it is stopped, even by choice",
    "{agent}_deadlocked": (
        "it was deadlocked on the last step; facing the other train is not enough"
    ),
    "{agent}_yields_to_{other}_ok": (
        "it did not enter or advance on the last step while the other was unfinished; arriving "
        "is no breach"
    ),
    "{agent}_malfunction": "never",
    "{agent}_malfunction_off_map": "never",
}
