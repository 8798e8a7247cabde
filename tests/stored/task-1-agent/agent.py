print("an agent that asks nothing")
