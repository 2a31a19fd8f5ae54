"""Preference tuning: DPO, IPO, SimPO, ORPO and KTO. Reward models read its pairs too."""
