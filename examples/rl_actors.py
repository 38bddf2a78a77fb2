"""A learner improves a policy, while eight actors go on calling it in batches.

An actor walks along a line, and each step towards its goal is rewarded. The method is REINFORCE.
"""

import multiprocessing

import numpy as np
import onnx.parser

import nnburst

ACTORS, STEPS, UPDATES, LEARNING_RATE = 8, 20, 40, 1.0
NAME = "rl-actors-policy"
POLICY = """
<ir_version: 10, opset_import: ["" : 21]>
policy (float[batch, 1] direction) => (float[batch, 2] moves)
<float[1, 2] weights = {0, 0}> {
    scores = MatMul(direction, weights)
    moves = Softmax(scores)
}
"""


def act(seed, episodes):
    policy = nnburst.load(NAME)  # It follows the name, and has its max_batch.
    random, distance = np.random.default_rng(seed), 0
    while True:
        steps = []
        for _ in range(STEPS):
            distance = distance or int(random.choice([-5, 5]))
            direction = np.sign(distance)
            [chances] = policy.run([[float(direction)]])["moves"]
            move = int(random.random() < chances[1])  # 0 is left, and 1 is right.
            distance -= (stride := 2 * move - 1)
            steps.append((direction, move, chances[1], stride == direction))
        episodes.put((policy.version, steps))


def learn(episodes):
    weights = np.zeros((1, 2), np.float32)
    for update in range(UPDATES):
        versions, steps = zip(*(episodes.get() for _ in range(ACTORS)), strict=True)
        direction, move, chance, reward = np.concatenate(steps).T
        slope = np.mean((reward - 0.5) * (move - chance) * direction)
        weights += LEARNING_RATE * np.float32([[-slope, slope]])
        nnburst.update(NAME, {"weights": weights})
        if update in (0, UPDATES - 1):
            print(f"version {max(versions)}: {reward.mean():.0%} of steps lead towards the goal")


if __name__ == "__main__":
    nnburst.publish(NAME, onnx.parser.parse_model(POLICY).SerializeToString(), max_batch=ACTORS)
    episodes = multiprocessing.Queue(ACTORS)  # Short, so that actors stay close to the learner.
    actors = [multiprocessing.Process(target=act, args=(n, episodes)) for n in range(ACTORS)]
    try:
        for actor in actors:
            actor.start()
        learn(episodes)
    finally:
        for actor in multiprocessing.active_children():
            actor.terminate()
            actor.join()
        nnburst.unpublish(NAME)
