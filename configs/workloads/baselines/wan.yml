AMD EPYC (family 25, model 1), 2 cores:
  wan:
    perf/per_device_tokens_per_sec: {value: 3422.0, better: higher, threshold: 0.15}
    temp_bytes: {value: 167430000.0, better: lower, threshold: 0.05}
