#!/bin/sh
sleep inf
