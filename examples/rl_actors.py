"""Eight actors step their own environments, and the driver batches their calls to one policy."""

import multiprocessing

import numpy as np

import nnburst
from nnburst import hal

STEPS = 300


def policy():
    """Scores the moves left and right, from the distance to the goal. Any number of rows."""
    builder = hal.ModelBuilder()
    distance = builder.input("distance", (-1, 1))
    scores = builder.fully_connected(distance, weights=[[-1], [1]], bias=[0, 0])
    return builder.build({"moves": builder.softmax(scores, beta=4.0, out=hal.tensor((-1, 2)))})


def act(model, seed):
    random, position, goal, goals_reached = np.random.default_rng(seed), 0, 5, 0
    for _ in range(STEPS):
        [(_, right)] = model.run([[goal - position]])["moves"]
        position += 1 if random.random() < right else -1
        if position == goal:
            goal, goals_reached = goal + int(random.choice([-5, 5])), goals_reached + 1
    return goals_reached


if __name__ == "__main__":
    model = nnburst.load(policy(), max_batch=8)
    with multiprocessing.Pool(8) as actors:
        reached = actors.starmap(act, [(model, seed) for seed in range(8)])
    print(f"8 actors reached {sum(reached)} goals in {STEPS} steps each")
