"""What an engine would write in place of moeplace: the least Python that does each job."""

from collections import OrderedDict

import numpy as np


class OrderedDictLru:
    """An LRU for each layer. It checks nothing, and may evict an expert of the same call."""

    def __init__(self, layers, slots):
        self.caches = [OrderedDict() for _ in range(layers)]
        self.slots = slots

    def place(self, layer, routing):
        cache = self.caches[layer]
        slots, loads = [], []
        for expert in routing.tolist():
            slot = cache.get(expert)
            if slot is None:
                slot = len(cache) if len(cache) < self.slots else cache.popitem(False)[1]
                cache[expert] = slot
                loads.append((expert, slot))
            else:
                cache.move_to_end(expert)
            slots.append(slot)
        return np.array(slots, np.int32), loads


class NumpyTide:
    """Counts, sorts and takes the set differences. It assigns no slots."""

    def __init__(self, layers, experts, slots):
        self.residents = [set(range(slots)) for _ in range(layers)]
        self.experts, self.slots = experts, slots

    def place(self, layer, routing):
        counts = np.bincount(routing.ravel(), minlength=self.experts)
        target = set(counts.argsort()[-self.slots :].tolist())
        residents, self.residents[layer] = self.residents[layer], target
        return target - residents, residents - target
