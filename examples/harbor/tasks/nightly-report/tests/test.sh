#!/bin/bash
reward=0
printf 'index\nrotate-logs\n' | diff - /app/report/failed.txt && reward=1
echo $reward >/logs/verifier/reward.txt
