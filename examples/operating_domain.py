"""In how much wind does a lander not crash? From a sweep to a certified box. It needs Box2D, and some minutes."""

import gymnasium
from gymnasium.envs.box2d.lunar_lander import heuristic

import safegym as sg

lander = gymnasium.make("LunarLander-v3")
agent = sg.as_policy(lambda state: heuristic(lander, state), batched=False)  # or "lander.zip", or "lander.onnx"
spec = sg.Spec({"no_crash": "always(not (terminated and reward < 0))"}, horizon=400, on_termination="end")
options = {"env_kwargs": {"enable_wind": True}, "threshold": 0.85}

# Each point of the grid gets a verdict, and all of them hold together.
over = {"wind_power": [0, 5, 20], "turbulence_power": [0, 0.5, 2]}
sweep = sg.sweep(agent, "LunarLander-v3", spec, over=over, max_episodes=400, **options)
print(sweep)
sg.write_report(sweep, "sweep.html")

# Over the whole ranges, the envelope is the part in which the agent is certified.
vary = {"wind_power": (0, 20), "turbulence_power": (0, 2)}
cert = sg.certify(agent, "LunarLander-v3", spec, vary=vary, episodes=4000, **options)
print(cert.envelope.ranges)
print(cert)
sg.write_report(cert, "domain.html")
