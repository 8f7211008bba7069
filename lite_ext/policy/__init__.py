"""The decision rule over K actions, budget allocation, policy value and the policy tree."""
