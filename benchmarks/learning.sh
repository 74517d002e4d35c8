#!/usr/bin/env bash
# The short runs of docs/learning.md, one after another: benchmarks/learning.sh [FOLDER] [NAME...]
set -euo pipefail

folder=${1:-outputs/learning}
names=("${@:2}")
[ ${#names[@]} -gt 0 ] || names=(a2c-pacman ppo-breakout ppo-hopper sac-pendulum td3-pendulum
    ars-cartpole dqn-cartpole a3c-doom)

for name in "${names[@]}"; do
    case $name in
        a2c-pacman) keys="total_timesteps=300_000 seed=0" ;;
        ppo-breakout) keys="total_timesteps=300_000 seed=0" ;;
        ppo-hopper) keys="total_timesteps=200_000 seed=0,1" ;;
        sac-pendulum | td3-pendulum) keys="total_timesteps=20_000 seed=0" ;;
        ars-cartpole) keys="seed=0" ;;
        dqn-cartpole) keys="total_timesteps=50_000 seed=0,1,2" ;;
        a3c-doom) keys="hardware.ranks=2 total_timesteps=40_000 seed=0" ;;
        *) echo "No run is called $name." >&2; exit 2 ;;
    esac
    if [ -e "$folder/$name" ]; then
        rlx resume "$folder/$name"
    else
        # shellcheck disable=SC2086
        rlx train -m "algo=${name%-*}" "env=${name#*-}" recipe=zoo $keys \
            "hydra.sweep.dir=$folder/$name"
    fi
done

rlx report "$folder"
rlx plot "$folder" "out=$folder/learning.png"
