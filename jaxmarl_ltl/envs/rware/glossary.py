"""When each atom is true."""

MEANINGS = {
    "requested_shelf_at_{x}_{y}": "a requested shelf is on that cell, standing or carried",
    "{agent}_at_{x}_{y}": "the robot is on that cell",
    "{agent}_at_goal": "it is on a goal",
    "{agent}_on_highway": "it is on a highway",
    "{agent}_in_queue_zone": "it is in the queue zone",
    "{agent}_in_delivery_zone": "it is in the delivery zone",
    "{agent}_loaded": "it has any shelf",
    "{agent}_carrying_requested": "it is a carrier: it has a requested shelf",
    "{agent}_requested_carrier_in_queue": "it is a carrier in the queue zone",
    "{agent}_requested_carrier_near_goal": "it is a carrier in the delivery zone",
    "{agent}_at_requested_shelf": "it is empty, and under a standing requested shelf",
    "{agent}_in_pickup_zone": "it is empty, and under or beside a standing requested shelf",
    "{agent}_blocking_requested_carrier": "it is ahead of another robot that is a carrier",
    "{agent}_queue_yield_ok": "it did not fail to yield to a carrier in the last step",
    "{agent}_delivery_lane_ok": "it did not stand in a carrier's lane in the last step",
    "{agent}_requested_carrier_progress_ok": (
        "it did not stand still as a carrier with a free way in the last step"
    ),
}
