#!/bin/sh
grep hello page
