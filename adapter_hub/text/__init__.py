"""Prompts, think policy, detokenizing, reply parsing and grammars."""
