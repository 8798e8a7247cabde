#!/bin/bash
echo "the answer is: $(cat /app/answer.txt)"
if [ "$(cat /app/answer.txt)" = clone ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
