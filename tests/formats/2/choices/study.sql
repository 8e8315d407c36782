BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'pinfer-tune-20ee7d91a7bb8873');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MAXIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_system_attributes" VALUES(1,1,'pinfer-tune-spent 48e85c1ee04fabc4','0');
INSERT INTO "study_system_attributes" VALUES(2,1,'pinfer-tune-result','{"schema_version": 2, "model": "example/tiny-Q8_0.gguf", "label": null, "device": {"cpu": "AMD EPYC", "machine": "x86_64", "system": "Linux", "isa": "avx512", "cores": 2, "memory_bytes": 25273536512}, "backend": "native", "cpu_backend": null, "processor": null, "store": {"weights": "bde75131236ebfd0", "quant": "own", "record": "tile", "folder": "stores", "order": "original", "conversion": {"share": 0.0, "error": 0.0}, "layout": "in_place"}, "profile": "profile-b2c430828a6136fb.npz", "budget": {"memory_bytes": 19393413120, "max_kl": 0.0, "max_error": 0.05, "context": 256, "max_source_kl": 9.0, "vram_bytes": null}, "params": {"cluster_size": 512, "cache_size": 0, "hot_neuron_threshold": 1.0, "prefetch_depth": 0, "prefetch_quota": 0, "cache_policy": "decay", "cache_window_size": 32, "io_depth": 2, "merge_size": 262144, "threads": 2, "prefill_threads": 0, "chunk_size": 256, "parallel": 0, "selector": "dense", "sparsity": [], "mean_stand_in": false, "routing_slack": [], "kv_type": "f16", "force_full_precision_layers": [], "accelerator": "", "vram_size": 0, "shared_size": 0, "cpu_layers": [], "split": 0.5, "prefill_split": 0.5, "adaptive_split": true, "work_group_size": 0}, "memory": {"process_bytes": 67108864, "weights_bytes": 237568, "kv_cache_bytes": 196608, "scratch_bytes": 8924064, "hot_bytes": 626688, "cache_bytes": 0, "accelerator_bytes": 0}, "measured": {"tokens_per_s": 1370.001545491623, "peak_rss_bytes": 71888896, "kl": 0.0, "latency_p99_s": null, "time_to_first_token_s": 0.012946198106840086, "request_latency_s": 0.03068710574893738, "total_tokens_per_s": 1303.4790679595176, "source_kl": 0.0, "source_top1_agreement": 1.0, "source_error": null, "top1_agreement": 1.0, "perplexity_change": 0.0, "error": null, "hit_rate": 1.0, "read_bytes_per_token": 4096.0, "kernel_read_bytes_per_token": 4096.0, "direct_io": true, "tokens": 19, "time_split": {"compute": 0.10303976370731051, "storage_wait": 0.0, "overhead": 0.8969602362926895, "python": 0.895085433618362}, "request_split": {"clients": 2, "prompts": 0.5352438702013594, "prompt_storage_wait": 0.0}, "accelerator_share": null}, "default": {"tokens_per_s": 1370.001545491623, "peak_rss_bytes": 71888896, "kl": null, "latency_p99_s": null, "time_to_first_token_s": 0.012946198106840086, "request_latency_s": 0.03068710574893738, "total_tokens_per_s": 1303.4790679595176, "source_kl": 0.0, "source_top1_agreement": 1.0, "source_error": null, "top1_agreement": null, "perplexity_change": null, "error": null, "hit_rate": 1.0, "read_bytes_per_token": 4096.0, "kernel_read_bytes_per_token": 4096.0, "direct_io": true, "tokens": 19, "time_split": {"compute": 0.10303976370731051, "storage_wait": 0.0, "overhead": 0.8969602362926895, "python": 0.895085433618362}, "request_split": {"clients": 2, "prompts": 0.5352438702013594, "prompt_storage_wait": 0.0}, "accelerator_share": null, "params": {"cluster_size": 512, "cache_size": 0, "hot_neuron_threshold": 1.0, "prefetch_depth": 0, "prefetch_quota": 0, "cache_policy": "decay", "cache_window_size": 32, "io_depth": 2, "merge_size": 262144, "threads": 2, "prefill_threads": 0, "chunk_size": 256, "parallel": 0, "selector": "dense", "sparsity": [], "mean_stand_in": false, "routing_slack": [], "kv_type": "f16", "force_full_precision_layers": [], "accelerator": "", "vram_size": 0, "shared_size": 0, "cpu_layers": [], "split": 0.5, "prefill_split": 0.5, "adaptive_split": true, "work_group_size": 0}}, "speedup": {"ratio": 1.0, "low": 1.0, "high": 1.0, "pairs": 0}, "search": {"trials": 1, "failed_trials": 0, "elapsed_s": 27.0, "seed": 0, "unproven": {"ratio": 0.454735583496571, "low": 0.22562498924780194, "high": 0.9164962249410119, "pairs": 5}, "objective": "latency", "min_tokens_per_s": null, "over_min_speed": null, "confirmed": true, "interrupted": false, "configs": 1, "timed_tokens": 95, "study": "pinfer-tune-20ee7d91a7bb8873", "workload": {"name": "file", "prompt_tokens": 50, "shared_tokens": 0, "answer_tokens": 20, "longest_tokens": 84, "concurrency": 2}}, "calibration": null, "loss_digest": null, "selector_layers": [], "long_prompt": null, "precisions": [{"model": "example/tiny-Q8_0.gguf", "quant": "Q8_0", "source_kl": 0.0, "source_top1_agreement": 1.0, "measured": {"tokens_per_s": 817.8373802692521, "peak_rss_bytes": 71847936, "kl": null, "latency_p99_s": null, "time_to_first_token_s": 0.021560267930041243, "request_latency_s": 0.05070776814502572, "total_tokens_per_s": 788.8337716934963}, "runs": 3, "outcome": "chosen"}, {"model": "example/tiny-Q4_0.gguf", "quant": "Q4_0", "source_kl": 0.04831732738238756, "source_top1_agreement": 0.44019607843137254, "measured": {"tokens_per_s": 556.1526392259503, "peak_rss_bytes": 71577600, "kl": null, "latency_p99_s": null, "time_to_first_token_s": 0.020505940109064435, "request_latency_s": 0.06058150927388886, "total_tokens_per_s": 660.2674723595959}, "runs": 3, "outcome": "slower"}], "notes": ["All of it can be pinned, so the cache and prefetch knobs are left out.", "The model is read where it lies. It fits, so packing it would gain nothing."]}');
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'model','"example/tiny-Q8_0.gguf"');
INSERT INTO "study_user_attributes" VALUES(2,1,'label','null');
INSERT INTO "study_user_attributes" VALUES(3,1,'quant','"own"');
INSERT INTO "study_user_attributes" VALUES(4,1,'device','{"cpu": "AMD EPYC", "machine": "x86_64", "system": "Linux", "isa": "avx512", "cores": 2, "memory_gib": 23.5, "disk": "ext4"}');
INSERT INTO "study_user_attributes" VALUES(5,1,'budget','{"memory_bytes": 19393413120, "max_kl": 0.0, "max_error": 0.05, "context": 256, "max_source_kl": null, "vram_bytes": null}');
INSERT INTO "study_user_attributes" VALUES(6,1,'objective','{"name": "latency", "min_tokens_per_s": null}');
INSERT INTO "study_user_attributes" VALUES(7,1,'workload','{"name": "file", "prompt_tokens": 50, "shared_tokens": 0, "answer_tokens": 20, "longest_tokens": 84, "concurrency": 2}');
INSERT INTO "study_user_attributes" VALUES(8,1,'version','"0.1.0"');
INSERT INTO "study_user_attributes" VALUES(9,1,'schema_version','1');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'threads',1.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 1, "high": 2}}');
INSERT INTO "trial_params" VALUES(2,1,'chunk_size',256.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 16, "high": 256}}');
INSERT INTO "trial_params" VALUES(3,1,'parallel',2.0,'{"name": "IntDistribution", "attributes": {"log": true, "step": 1, "low": 1, "high": 2}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'knobs','{"cluster_size": 512, "cache_size": 0, "hot_neuron_threshold": 1.0, "prefetch_depth": 0, "prefetch_quota": 0, "cache_policy": "decay", "cache_window_size": 32, "io_depth": 2, "merge_size": 262144, "threads": 1, "prefill_threads": 2, "chunk_size": 256, "parallel": 0, "selector": "dense", "sparsity": [], "mean_stand_in": false, "routing_slack": [], "kv_type": "f16", "force_full_precision_layers": [], "accelerator": "", "vram_size": 0, "shared_size": 0, "cpu_layers": [], "split": 0.5, "prefill_split": 0.5, "adaptive_split": true, "work_group_size": 0}');
INSERT INTO "trial_user_attributes" VALUES(2,1,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(3,1,'started','1798840972.4873483');
INSERT INTO "trial_user_attributes" VALUES(4,1,'result','{"outcome": "ok", "measured": {"tokens_per_s": 326.68832656099846, "peak_rss_bytes": 71741440, "kl": null, "latency_p99_s": null, "time_to_first_token_s": 0.026116479499989964, "request_latency_s": 0.09950057200001083, "total_tokens_per_s": 402.00773921174687, "source_kl": null, "source_top1_agreement": null, "source_error": null, "top1_agreement": null, "perplexity_change": null, "error": null, "hit_rate": 1.0, "read_bytes_per_token": 4096.0, "kernel_read_bytes_per_token": 4096.0, "direct_io": true, "tokens": 19, "time_split": {"compute": 0.026669098374072404, "storage_wait": 0.0, "overhead": 0.9733309016259276, "python": 0.9723436151148154}, "request_split": {"clients": 2, "prompts": 0.41548668685005685, "prompt_storage_wait": 0.0}, "accelerator_share": null}, "deviation": 0.0}');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,4.35382371902781617478e-01,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2027-01-01 22:02:52.487424','2027-01-01 22:02:54.286723');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
