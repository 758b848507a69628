python:
  Emulator.__enter__: null
  Emulator.__exit__: null
  Emulator.cloud.advance: (name, state, *, error=None, initiator=None, nodes=True)
  Emulator.cloud.announce: (name, *, maintenance=None, ends_at=None)
  Emulator.cloud.calls: ()
  Emulator.cloud.create: (name, /, *, accelerator_type="v4-8", state="READY", addresses=None, workers=None,
    ready_after=None, **fields)
  Emulator.cloud.create_group: (name, *, machine_type="ct6e-standard-4t", topology="4x4", size=None,
    state="ACTIVE", error=None, zone=None, addresses=None, instance_names=None, provisioning_model="STANDARD",
    labels=None, lists_hosts=False)
  Emulator.cloud.create_instance: (name, /, *, machine_type="ct6e-standard-4t", status="RUNNING", address=None,
    **fields)
  Emulator.cloud.delay: (seconds)
  Emulator.cloud.delete: (name)
  Emulator.cloud.delete_between_pages: (name)
  Emulator.cloud.fail: (status=None, *, reason=None, message=None, project=None, zone=None, count=None,
    page=None, method=None, consumer=None)
  Emulator.cloud.garble: (kind)
  Emulator.cloud.get: (name)
  Emulator.cloud.heal: ()
  Emulator.cloud.instances: (group)
  Emulator.cloud.preempt: (name)
  Emulator.cloud.put: (node, *, drop_unknown=False)
  Emulator.cloud.put_compute: (name, resource)
  Emulator.cloud.put_machine_type: (name, *, guest_cpus, accelerators=())
  Emulator.cloud.put_node_pool: (cluster, pool)
  Emulator.cloud.put_queued: (resource)
  Emulator.cloud.queue: (name, *, node_ids=None, node_count=None, prefix=None, accelerator_type="v4-8",
    spot=False, state="WAITING_FOR_RESOURCES", addresses=None, labels=None)
  Emulator.cloud.repair: (name)
  Emulator.cloud.restock: (zone)
  Emulator.cloud.set_addresses: (addresses, *, zone=None)
  Emulator.cloud.set_operation_time: (seconds)
  Emulator.cloud.set_page_size: (size)
  Emulator.cloud.set_paging: (by)
  Emulator.cloud.set_unreachable: (zones)
  Emulator.cloud.stock_out: (zone, *, kind="stockout", at_once=False)
  Emulator.cloud.update: (name, /, **fields)
  Emulator.start: ()
  Emulator.stop: ()
  tpu_discovery.Ambiguous: (detail, *, code=None, problem=None)
  tpu_discovery.Cancelled: '(detail="The call was cancelled: its `cancel` event is set.")'
  tpu_discovery.Change: (outcome, *, lost=False)
  tpu_discovery.Client: (url=None, *, token=None, timeout=3.0, fallback=True, use_proxy=False, ca_file=None)
  tpu_discovery.Client.__enter__: null
  tpu_discovery.Client.__exit__: null
  tpu_discovery.Client.close: ()
  tpu_discovery.Client.cluster_spec: (name=None, *, job_name="worker", coordinator_name=None, coordinator_address=None,
    **options)
  tpu_discovery.Client.describe: (name=None, *, zone=None, project=None, namespace=None, source=None,
    order=None)
  tpu_discovery.Client.endpoints: (name=None, **options)
  tpu_discovery.Client.env: (name=None, *, framework, rank=None, coordinator_port=None, megascale_port=None,
    **options)
  tpu_discovery.Client.events: (name=None, *, since=None, until=None, follow=False, types=None, status=None,
    zone=None, project=None, namespace=None, source=None, accelerator_type=None, labels=None, cancel=None)
  tpu_discovery.Client.list: (*, status=None, zone=None, project=None, namespace=None, source=None,
    accelerator_type=None, labels=None)
  tpu_discovery.Client.master: (name=None, **options)
  tpu_discovery.Client.node_pools: (name=None, *, cluster=None)
  tpu_discovery.Client.report: (*, since=None, until=None, by="zone", zone=None, project=None, namespace=None,
    source=None, accelerator_type=None, labels=None)
  tpu_discovery.Client.resolve: (name=None, *, zone=None, project=None, namespace=None, source=None,
    network=None, port=None, allow=None, max_age=None, generation=None, order=None, wait=None, fresh=None,
    cancel=None)
  tpu_discovery.Client.watch: (name=None, *, since=None, zone=None, project=None, namespace=None, source=None,
    network=None, port=None, allow=None, order=None, cancel=None)
  tpu_discovery.Client.whoami: (name=None, *, rank=None, zone=None, project=None, namespace=None, source=None,
    order=None)
  tpu_discovery.Denied: (detail, *, code=None, problem=None)
  tpu_discovery.Description: (members, *, age=0, stale=False)
  tpu_discovery.DiscoveryError: (detail, *, code=None, problem=None)
  tpu_discovery.Event: null
  tpu_discovery.EventType: null
  tpu_discovery.Events: (service, query, follow, warn)
  tpu_discovery.Framework: null
  tpu_discovery.Gone: (detail, *, code=None, problem=None)
  tpu_discovery.InvalidRequest: (detail, *, code=None, problem=None)
  tpu_discovery.NodePoolList: (pools, *, unchecked=(), age=0, stale=False)
  tpu_discovery.NotFound: (detail, *, code=None, problem=None)
  tpu_discovery.NotReady: (detail, *, code=None, problem=None)
  tpu_discovery.Resolution: (*, origin, endpoints=(), master="", name=None, slices=(), generation=None,
    age=None, stale=False, _facts=None)
  tpu_discovery.Resolution.cluster_spec: (job_name="worker", *, coordinator_name=None, coordinator_address=None)
  tpu_discovery.Status: null
  tpu_discovery.Summary: null
  tpu_discovery.TpuList: (tpus, *, unchecked=(), age=0, stale=False)
  tpu_discovery.Unavailable: (detail, *, code=None, problem=None)
  tpu_discovery.Worker: null
  tpu_discovery.__version__: null
  tpu_discovery._rules.addresses.DEFAULT_PORT: 8470
  tpu_discovery._rules.addresses.is_host: (text)
  tpu_discovery._rules.names.is_name: (text)
  tpu_discovery.jax.initialize: (name=None, *, rank=None, coordinator_port=None, megascale_port=None,
    client=None, **options)
  tpu_discovery.tensorflow.TPUClusterResolver: (tpu=None, zone=None, project=None, job_name="worker",
    coordinator_name=None, coordinator_address=None, *, client=None, **options)
  tpu_discovery.tensorflow.TPUClusterResolver.cluster_spec: ()
  tpu_discovery.tensorflow.TPUClusterResolver.connect: (tpu=None, zone=None, project=None, **options)
  tpu_discovery.tensorflow.TPUClusterResolver.master: (task_type=None, task_id=None, rpc_layer=None)
  tpu_discovery_service.emulator.server.Emulator: (bind=("127.0.0.1", 0), grpc_bind=("127.0.0.1", 0),
    *, cloud=None)
  tpu_discovery_service.files.to_text: (data)
  tpu_discovery_service.flags.Flag: (name, help, metavar=None, parse="function", default=None, repeats=False)
  tpu_discovery_service.flags.Values: null
  tpu_discovery_service.flags.existing_file: (text)
  tpu_discovery_service.fleet.node.Node: (*, name, project, zone, id=None, created=None, state, health=None,
    health_description=None, accelerator_type=None, config_type=None, topology=None, runtime_version=None,
    spot=False, labels=(), endpoints=(), interfaces=1, request=None, multislice=False, notices="Notices")
  tpu_discovery_service.fleet.node.Node.to_tpu: (source)
  tpu_discovery_service.fleet.scope.Kind: null
  tpu_discovery_service.fleet.scope.Kind.RECORD: null
  tpu_discovery_service.fleet.scope.Reading: (tpus, unreachable=frozenset(), age=0, node_pools=(), notices="_HAS_DEFAULT_FACTORY_CLASS")
  tpu_discovery_service.fleet.scope.Scope: (*, name, source, project=None, zone=None, only_zones=(),
    namespace=None, kind="LIVE", api="TPU", intervals=1, endpoint="")
  tpu_discovery_service.fleet.tpu.Tpu: (*, name, source, api="TPU", project=None, zone=None, region=None,
    namespace=None, status, state, health=None, reason=None, advice=None, generation, uid=None, accelerator_type=None,
    topology=None, chips=None, num_shards=None, runtime_version=None, spot=False, labels=(), created=None,
    group=None, slice=None, multislice=False, due=False, finished=False, ending=None, processes_per_worker=1,
    pods=(), complete, workers=(), order="UPSTREAM", instances=(), notices="Notices")
  tpu_discovery_service.fleet.tpu.Worker: (address, port, external_address=None)
  tpu_discovery_service.sources.SourceError: (detail, *, denied=False)
  tpu_discovery_service.sources.table.SourceType: (*, name, title, module, flags, filters=(), options=(),
    check="function", lists_tpus=True, local=False)
objects:
  Resolution: [age, cluster_spec, endpoints, generation, hosts, master, name, ordered, origin, slices,
    stale]
  Change: [error, lost, resolution, status]
  Description: [age, stale, is dict]
  TpuList: [age, stale, unchecked, is list]
  NodePoolList: [age, stale, unchecked, is list]
  Emulator: [cloud, grpc_url, start, stop, url]
  Ambiguous: [code, problem, is DiscoveryError, is Exception, code ambiguous]
  Denied: [code, problem, is DiscoveryError, is Exception, code forbidden]
  DiscoveryError: [code, problem, is Exception, code unavailable]
  Gone: [code, problem, is DiscoveryError, is Exception, code gone]
  InvalidRequest: [code, problem, is DiscoveryError, is ValueError, is Exception, code invalid_request]
  NotFound: [code, problem, is DiscoveryError, is Exception, code not_found]
  NotReady: [code, problem, is DiscoveryError, is Exception, code not_ready]
  Unavailable: [code, problem, is DiscoveryError, is Exception, code unavailable]
flags:
  list: [--json, --url=, --direct, --timeout=, --timeout(3), --no-fallback, --use-proxy, --ca-file=,
    --status=, --status=ready, --status=unhealthy, --status=not_ready, --status=gone, --zone=, --project=,
    --namespace=, --source=, --accelerator-type=, --label=]
  describe: [--json, --order=, --order=name, --url=, --direct, --timeout=, --timeout(3), --no-fallback,
    --use-proxy, --ca-file=, --zone=, --project=, --namespace=, --source=]
  master: [--json, --order=, --order=name, --wait=, --url=, --direct, --timeout=, --timeout(3), --no-fallback,
    --use-proxy, --ca-file=, --zone=, --project=, --namespace=, --source=, --network=, --network=internal,
    --network=external, --port=, --allow=, --max-age=, --fresh, --generation=]
  endpoints: [--json, --order=, --order=name, --wait=, --format=, --format=text, --format=grpc, --url=,
    --direct, --timeout=, --timeout(3), --no-fallback, --use-proxy, --ca-file=, --zone=, --project=,
    --namespace=, --source=, --network=, --network=internal, --network=external, --port=, --allow=,
    --max-age=, --fresh, --generation=]
  hosts: [--json, --order=, --order=name, --wait=, --url=, --direct, --timeout=, --timeout(3), --no-fallback,
    --use-proxy, --ca-file=, --zone=, --project=, --namespace=, --source=, --network=, --network=internal,
    --network=external, --port=, --allow=, --max-age=, --fresh, --generation=]
  cluster-spec: [--json, --order=, --order=name, --wait=, --url=, --direct, --timeout=, --timeout(3),
    --no-fallback, --use-proxy, --ca-file=, --zone=, --project=, --namespace=, --source=, --network=,
    --network=internal, --network=external, --port=, --allow=, --max-age=, --fresh, --generation=, --job-name=,
    --coordinator-name=, --coordinator-address=]
  wait: [--json, --order=, --order=name, --wait=, --url=, --direct, --timeout=, --timeout(3), --no-fallback,
    --use-proxy, --ca-file=, --zone=, --project=, --namespace=, --source=, --network=, --network=internal,
    --network=external, --port=, --allow=, --max-age=, --fresh, --generation=]
  watch: [--json, --order=, --order=name, --url=, --direct, --timeout=, --timeout(3), --no-fallback,
    --use-proxy, --ca-file=, --zone=, --project=, --namespace=, --source=, --network=, --network=internal,
    --network=external, --port=, --allow=, --since=]
  create: [--project=, --zone=, --accelerator-type=, --version=, --network=, --subnetwork=, --range=,
    --internal-ips, --description=, --label=, --preemptible, --spot, --reserved, --service-account=,
    --replace, --timeout=, --timeout(3600), --dry-run, --api-endpoint=, --json, --queued, --slices=,
    --valid-until=]
  run: [--order=, --order=name, --wait=, --url=, --direct, --timeout=, --timeout(3), --no-fallback,
    --use-proxy, --ca-file=, --zone=, --project=, --namespace=, --source=, --network=, --network=internal,
    --network=external, --port=, --allow=, --max-age=, --fresh, --generation=, --framework=, --framework=jax,
    --framework=torch, --framework=tensorflow, --coordinator-port=, --megascale-port=, --megascale-port(8081),
    --log-dir=, --grace=, --grace(30), --on-loss=, --restart, --max-restarts=, --max-restarts(10), --user=,
    --ssh-option=, --connect-timeout=, --connect-timeout(300), --heartbeat-timeout=, --heartbeat-timeout(120)]
  ssh: [--order=, --order=name, --wait=, --worker=, --worker(0), --url=, --direct, --timeout=, --timeout(3),
    --no-fallback, --use-proxy, --ca-file=, --zone=, --project=, --namespace=, --source=, --network=,
    --network=internal, --network=external, --port=, --allow=, --max-age=, --fresh, --generation=, --user=,
    --ssh-option=]
  delete: [--project=, --zone=, --yes, --queued, --timeout=, --timeout(3600), --dry-run, --api-endpoint=,
    --json]
  events: [--json, --follow, --url=, --timeout=, --timeout(3), --no-fallback, --use-proxy, --ca-file=,
    --since=, --until=, --status=, --status=ready, --status=unhealthy, --status=not_ready, --status=gone,
    --zone=, --project=, --namespace=, --source=, --accelerator-type=, --label=, --type=]
  report: [--json, --by=, --url=, --timeout=, --timeout(3), --no-fallback, --use-proxy, --ca-file=,
    --since=, --until=, --zone=, --project=, --namespace=, --source=, --accelerator-type=, --label=]
  whoami: [--json, --order=, --order=name, --url=, --direct, --timeout=, --timeout(3), --no-fallback,
    --use-proxy, --ca-file=, --zone=, --project=, --namespace=, --source=, --rank=]
  env: [--json, --order=, --order=name, --wait=, --url=, --direct, --timeout=, --timeout(3), --no-fallback,
    --use-proxy, --ca-file=, --zone=, --project=, --namespace=, --source=, --framework=, --framework=jax,
    --framework=torch, --framework=tensorflow, --coordinator-port=, --megascale-port=, --megascale-port(8081),
    --rank=, --network=, --network=internal, --network=external, --port=, --allow=, --max-age=, --fresh,
    --generation=]
  exec: [--order=, --order=name, --wait=, --url=, --direct, --timeout=, --timeout(3), --no-fallback,
    --use-proxy, --ca-file=, --zone=, --project=, --namespace=, --source=, --framework=, --framework=jax,
    --framework=torch, --framework=tensorflow, --coordinator-port=, --megascale-port=, --megascale-port(8081),
    --rank=, --network=, --network=internal, --network=external, --port=, --allow=, --max-age=, --fresh,
    --generation=, --stop-on-loss, --grace=, --grace(30)]
  targets: [prometheus, ansible, ssh-config, --url=, --direct, --timeout=, --timeout(3), --no-fallback,
    --use-proxy, --ca-file=, --status=, --status=ready, --status=unhealthy, --status=not_ready, --status=gone,
    --zone=, --project=, --namespace=, --source=, --accelerator-type=, --label=, --network=, --network=internal,
    --network=external, --port=, --user=, --list, --host=]
  node-pools: [--json, --cluster=, --pod-spec, --url=, --direct, --timeout=, --timeout(3), --no-fallback,
    --use-proxy, --ca-file=]
  completion: [bash, zsh, fish]
  doctor: [--json, --order=, --order=name, --url=, --direct, --timeout=, --timeout(3), --no-fallback,
    --use-proxy, --ca-file=, --zone=, --project=, --namespace=, --source=]
  emulator: [--fleet=, --empty, --addresses=, --addresses(192.0.2.), --bind=, '--bind(127.0.0.1:8401)',
    --grpc-bind=, '--grpc-bind(127.0.0.1:8402)']
  serve: [--project=, --zone=, --compute, --order=, --inventory=, --kubeconfig=, --in-cluster, --namespace=,
    --gke-cluster=, --refresh=, --refresh(5), --max-stale=, --max-stale(300), --upstream-timeout=, --upstream-timeout(20),
    --api-endpoint=, --api-discovery-url=, --demo, --bind=, '--bind(127.0.0.1:8400)', --path-prefix=,
    --idle-timeout=, --idle-timeout(75), --identity=, --audience=, --allow-caller=, --token-file=, --allow-network=,
    --trusted-proxy=, --tls-cert=, --tls-key=, --allow-unauthenticated, --log-requests, --state-dir=,
    --history-days=, --history-days(30), --max-waiters=, --max-waiters(20000)]
variables:
  serve: [TPU_DISCOVERY_PROJECT, TPU_DISCOVERY_ZONE, TPU_DISCOVERY_COMPUTE, TPU_DISCOVERY_ORDER, TPU_DISCOVERY_INVENTORY,
    TPU_DISCOVERY_KUBECONFIG, TPU_DISCOVERY_IN_CLUSTER, TPU_DISCOVERY_NAMESPACE, TPU_DISCOVERY_GKE_CLUSTER,
    TPU_DISCOVERY_REFRESH, TPU_DISCOVERY_MAX_STALE, TPU_DISCOVERY_UPSTREAM_TIMEOUT, TPU_DISCOVERY_API_ENDPOINT,
    TPU_DISCOVERY_API_DISCOVERY_URL, TPU_DISCOVERY_DEMO, TPU_DISCOVERY_BIND, TPU_DISCOVERY_PATH_PREFIX,
    TPU_DISCOVERY_IDLE_TIMEOUT, TPU_DISCOVERY_IDENTITY, TPU_DISCOVERY_TOKEN_FILE, TPU_DISCOVERY_ALLOW_NETWORK,
    TPU_DISCOVERY_TRUSTED_PROXY, TPU_DISCOVERY_TLS_CERT, TPU_DISCOVERY_TLS_KEY, TPU_DISCOVERY_ALLOW_UNAUTHENTICATED,
    TPU_DISCOVERY_LOG_REQUESTS, TPU_DISCOVERY_HISTORY_DAYS, TPU_DISCOVERY_MAX_WAITERS, TPU_DISCOVERY_STATE_DIR]
  master: [TPU_DISCOVERY_URL, TPU_DISCOVERY_TOKEN, TPU_DISCOVERY_CA_FILE]
  delete: [TPU_DISCOVERY_API_ENDPOINT]
commands:
  --version: {exit: 0}
  list --json: {exit: 0, prints: {tpus: [{name: string, source: string, project: string, zone: string,
          namespace: null, group: string, status: string, state: string, health: string, reason: string,
          generation: string, uid: string, accelerator_type: string, topology: string, chips: number,
          num_shards: number, runtime_version: string, spot: boolean, labels: {env: string, team: string},
          created: string, slices: [{name: string, worker_count: number}], worker_count: number, processes_per_worker: number,
          order: string, maintenance: {start: string, end: string, type: string, status: string}, ends_at: string,
          symptoms: array, requested: string}], unchecked: array}}
  describe demo-v4-32 --json: {exit: 0, prints: {name: string, source: string, project: string, zone: string,
      namespace: null, group: null, status: string, state: string, health: string, reason: null, generation: string,
      uid: string, accelerator_type: string, topology: string, chips: number, num_shards: number, runtime_version: string,
      spot: boolean, labels: {env: string, team: string}, created: string, slices: [{name: string, worker_count: number}],
      worker_count: number, processes_per_worker: number, order: string, maintenance: null, ends_at: null,
      symptoms: array, requested: null, workers: [{rank: number, slice: number, worker: number, address: string,
          port: number, external_address: string}]}}
  master demo-v4-32 --json: {exit: 0, prints: {master: string}}
  endpoints demo-v4-32 --json: {exit: 0, prints: {name: string, generation: string, master: string,
      endpoints: array, slices: [{name: string, worker_count: number}], origin: string, age: number,
      stale: boolean}}
  hosts demo-v4-32 --json: {exit: 0, prints: {hosts: array}}
  hosts demo-v7x-32 --json: {exit: 0, prints: {hosts: array}}
  events --json: {exit: 0, prints: {id: string, time: string, type: string, reason: null, name: string,
      group: null, source: string, project: string, zone: string, namespace: null, accelerator_type: string,
      chips: number, spot: boolean, labels: {env: string, team: string}, generation: string, status: string,
      state: string}}
  report --json: {exit: 0, prints: {since: string, until: string, by: string, groups: [{key: string,
          preemptions: number, ready_chip_hours: number, seconds_in_queue: {count: number, mean: null,
            max: null}, seconds_to_preemption: {count: number, mean: null, max: null}}], total: {preemptions: number,
        ready_chip_hours: number, seconds_in_queue: {count: number, mean: number, max: number}, seconds_to_preemption: {
          count: number, mean: number, max: number}}, gaps: [{start: string, end: string, reason: string,
          scopes: array}]}}
  cluster-spec demo-v4-32 --json: {exit: 0, prints: {worker: array}}
  wait demo-v4-32 --json: {exit: 0, prints: {name: string, generation: string, master: string, endpoints: array,
      slices: [{name: string, worker_count: number}], origin: string, age: number, stale: boolean}}
  whoami demo-v4-8 --json: {exit: 0, prints: {name: string, zone: string, project: string, slice: number,
      worker: number, rank: number}}
  env demo-v4-8 --framework jax --json: {exit: 0, prints: {JAX_COORDINATOR_ADDRESS: string, TPU_DISCOVERY_PROCESS_COUNT: string,
      TPU_DISCOVERY_PROCESS_ID: string, TPU_WORKER_ID: string, TPU_WORKER_HOSTNAMES: string}}
  exec demo-v4-8 --framework jax -- false: {exit: 1}
  exec demo-v4-8 --framework jax --stop-on-loss -- false: {exit: 1}
  exec demo-v4-8 --framework jax -- /dev/null: {exit: 126}
  exec demo-v4-8 --framework jax -- no-such-program: {exit: 127}
  node-pools tpu-pool --pod-spec: {exit: 0}
  targets ssh-config: {exit: 0}
  doctor demo-v4-32 --json: {exit: 0, prints: {resolves: boolean, code: null, checks: [{section: string,
          level: string, subject: string, detail: string}]}}
  completion bash: {exit: 0}
  master --no-such-flag: {exit: 2}
  master no-such-tpu: {exit: 3}
  master demo-v7x-32: {exit: 2}
  master demo-creating: {exit: 4}
  master demo-unhealthy: {exit: 4}
  wait demo-creating --wait 0.1: {exit: 4}
  master demo-preempted: {exit: 5}
  wait demo-preempted: {exit: 5}
  master demo-v4-32 --generation other: {exit: 5}
  master demo-v4-32 --url http://127.0.0.1:9: {exit: 6}
  TPU_DISCOVERY_TOKEN=wrong master demo-v4-32: {exit: 7}
  run demo-preempted -- true: {exit: 5}
  ssh demo-creating: {exit: 4}
  serve: {exit: 2}
  create train --project example --accelerator-type v4-8 --version base --zone us-east5-b --json: {
    exit: 0, prints: {name: string, project: string, zone: string, accelerator_type: string, generation: string,
      master: string, endpoints: array}}
  create train --project example --accelerator-type v4-8 --version base --zone us-east5-b: {exit: 2}
  create other --project example --accelerator-type v4-8 --version base --zone out-of-stock: {exit: 5}
  create other --project example --accelerator-type v4-8 --version base --zone out-of-quota: {exit: 1}
  delete train --project example --zone us-east5-b --yes --json: {exit: 0, prints: {name: string, project: string,
      zone: string, deleted: boolean}}
  delete train --project example --zone us-east5-b --yes: {exit: 3}
  create queued --project example --accelerator-type v4-8 --version base --zone us-east5-b --queued --json: {
    exit: 0, prints: {name: string, project: string, zone: string, accelerator_type: string, generation: string,
      master: string, endpoints: array}}
  delete queued --project example --zone us-east5-b --queued --yes --json: {exit: 0, prints: {name: string,
      project: string, zone: string, deleted: boolean, zones: array}}
  delete train --project denied --zone us-east5-b --yes: {exit: 7}
  watch demo-v4-32 --json, then Ctrl-C: {exit: 130, prints: {time: string, status: string, lost: boolean,
      resolution: {name: string, generation: string, master: string, endpoints: array, slices: [{name: string,
            worker_count: number}], origin: string, age: number, stale: boolean}, error: null}}
  list, into a closed pipe: {exit: 141}
routes:
  /tpus: [project, zone, namespace, source=cloud-tpu, source=compute, source=inventory, source=kubernetes,
    status=ready, status=unhealthy, status=not_ready, status=gone, accelerator_type, label, wait, fresh=true,
    fresh=false, fresh(false), If-None-Match]
  /tpus/{name}: [project, zone, namespace, source=cloud-tpu, source=compute, source=inventory, source=kubernetes,
    wait, fresh=true, fresh=false, fresh(false), If-None-Match, order=name, workers=true, workers=false,
    workers(true)]
  /tpus/{name}/master: [project, zone, namespace, source=cloud-tpu, source=compute, source=inventory,
    source=kubernetes, network=internal, network=external, network(internal), port, allow=unhealthy,
    allow=not_ready, max_age, generation, order=name, wait, fresh=true, fresh=false, fresh(false), If-None-Match]
  /tpus/{name}/endpoints: [project, zone, namespace, source=cloud-tpu, source=compute, source=inventory,
    source=kubernetes, network=internal, network=external, network(internal), port, allow=unhealthy,
    allow=not_ready, max_age, generation, order=name, wait, fresh=true, fresh=false, fresh(false), If-None-Match,
    format=json, format=text, format=grpc, format(json)]
  /tpus/{name}/hosts: [project, zone, namespace, source=cloud-tpu, source=compute, source=inventory,
    source=kubernetes, network=internal, network=external, network(internal), port, allow=unhealthy,
    allow=not_ready, max_age, generation, order=name, wait, fresh=true, fresh=false, fresh(false), If-None-Match,
    format=text, format=json, format(text)]
  /tpus/{name}/cluster-spec: [project, zone, namespace, source=cloud-tpu, source=compute, source=inventory,
    source=kubernetes, network=internal, network=external, network(internal), port, allow=unhealthy,
    allow=not_ready, max_age, generation, order=name, wait, fresh=true, fresh=false, fresh(false), If-None-Match,
    job_name, job_name(worker), coordinator_name, coordinator_address]
  /tpus/{name}/env: [project, zone, namespace, source=cloud-tpu, source=compute, source=inventory, source=kubernetes,
    network=internal, network=external, network(internal), port, allow=unhealthy, allow=not_ready, max_age,
    generation, order=name, wait, fresh=true, fresh=false, fresh(false), If-None-Match, framework=jax,
    framework=torch, framework=tensorflow, rank, ip, process, format=json, format=shell, format(json),
    coordinator_port, megascale_port]
  /targets/prometheus: [name, project, zone, namespace, source=cloud-tpu, source=compute, source=inventory,
    source=kubernetes, status=ready, status=unhealthy, status=not_ready, status=gone, accelerator_type,
    label, network=internal, network=external, network(internal), port, wait, fresh=true, fresh=false,
    fresh(false), If-None-Match]
  /targets/ansible: [name, project, zone, namespace, source=cloud-tpu, source=compute, source=inventory,
    source=kubernetes, status=ready, status=unhealthy, status=not_ready, status=gone, accelerator_type,
    label, network=internal, network=external, network(internal), port, wait, fresh=true, fresh=false,
    fresh(false), If-None-Match, user]
  /targets/ssh-config: [name, project, zone, namespace, source=cloud-tpu, source=compute, source=inventory,
    source=kubernetes, status=ready, status=unhealthy, status=not_ready, status=gone, accelerator_type,
    label, network=internal, network=external, network(internal), port, wait, fresh=true, fresh=false,
    fresh(false), If-None-Match, user]
  /whoami: [ip, project, zone, order=name, namespace, source=cloud-tpu, source=compute, source=inventory,
    source=kubernetes, wait, fresh=true, fresh=false, fresh(false), If-None-Match]
  /events: [since, until, type=requested, type=appeared, type=ready, type=unhealthy, type=not_ready,
    type=preempted, type=stopped, type=finished, type=failed, type=replaced, type=maintenance, type=removed,
    name, project, zone, namespace, source=cloud-tpu, source=compute, source=inventory, source=kubernetes,
    status=ready, status=unhealthy, status=not_ready, status=gone, accelerator_type, label, limit, limit(1000),
    after, wait]
  /report: [since, since(7d), until, by, by(zone), project, zone, namespace, source=cloud-tpu, source=compute,
    source=inventory, source=kubernetes, accelerator_type, label]
  /node-pools: [cluster, wait, fresh=true, fresh=false, fresh(false), If-None-Match]
  /node-pools/{name}: [cluster, wait, fresh=true, fresh=false, fresh(false), If-None-Match]
  /discovery/tpu/v1: []
  /discovery/tpu/v1alpha1: []
  /discovery/tpu/v2: []
  /v1/projects/{project}/locations/{zone}/nodes/{name}: [alt=json]
  /v1alpha1/projects/{project}/locations/{zone}/nodes/{name}: [alt=json]
  /scopes: []
  /healthz: []
  /readyz: []
  /health: []
  /ready: []
  /metrics: []
  /openapi.json: []
  /: [q, status=, status=trouble, status=ready, status=unhealthy, status=not_ready, status=gone, zone,
    accelerator_type, sort=name, sort=-name, sort=status, sort=-status, sort=type, sort=-type, sort=chips,
    sort=-chips, sort=workers, sort=-workers, sort=zone, sort=-zone, sort=created, sort=-created, sort(name),
    page]
  /fleet/{name}: [project, zone, namespace, source=cloud-tpu, source=compute, source=inventory, source=kubernetes,
    page]
  /history: [since, since(7d), until, type, name, project, zone, namespace, source=cloud-tpu, source=compute,
    source=inventory, source=kubernetes, accelerator_type, label, before, page]
  /queue: [page]
  /pools: []
  /reference: []
  /static/{file}: []
answers:
  /tpus: {head: [200, application/json, Age, Cache-Status, ETag], body: {tpus: [{name: string, source: string,
          project: string, zone: string, namespace: null, group: string, status: string, state: string,
          health: string, reason: string, generation: string, uid: string, accelerator_type: string,
          topology: string, chips: number, num_shards: number, runtime_version: string, spot: boolean,
          labels: {env: string, team: string}, created: string, slices: [{name: string, worker_count: number}],
          worker_count: number, processes_per_worker: number, order: string, maintenance: {start: string,
            end: string, type: string, status: string}, ends_at: string, symptoms: array, requested: string}],
      unchecked: array}}
  /tpus/demo-v4-32: {head: [200, application/json, Age, Cache-Status, ETag], body: {name: string, source: string,
      project: string, zone: string, namespace: null, group: null, status: string, state: string, health: string,
      reason: null, generation: string, uid: string, accelerator_type: string, topology: string, chips: number,
      num_shards: number, runtime_version: string, spot: boolean, labels: {env: string, team: string},
      created: string, slices: [{name: string, worker_count: number}], worker_count: number, processes_per_worker: number,
      order: string, maintenance: null, ends_at: null, symptoms: array, requested: null, workers: [
        {rank: number, slice: number, worker: number, address: string, port: number, external_address: string}]}}
  /tpus/demo-v4-32/master: {head: [200, text/plain, Age, Cache-Status, ETag]}
  /tpus/demo-v4-32/endpoints: {head: [200, application/json, Age, Cache-Status, ETag], body: {name: string,
      generation: string, master: string, endpoints: array, slices: [{name: string, worker_count: number}]}}
  /tpus/demo-v4-32/cluster-spec: {head: [200, application/json, Age, Cache-Status, ETag], body: {worker: array}}
  /tpus/demo-v4-32/env?framework=tensorflow&rank=0: {head: [200, application/json, Age, Cache-Status,
      ETag], body: {TF_CONFIG: string}}
  /tpus/demo-multislice/env?framework=jax&rank=0: {head: [200, application/json, Age, Cache-Status,
      ETag], body: {JAX_COORDINATOR_ADDRESS: string, TPU_DISCOVERY_PROCESS_COUNT: string, TPU_DISCOVERY_PROCESS_ID: string,
      TPU_WORKER_ID: string, TPU_WORKER_HOSTNAMES: string, MEGASCALE_COORDINATOR_ADDRESS: string, MEGASCALE_PORT: string,
      MEGASCALE_NUM_SLICES: string, MEGASCALE_SLICE_ID: string}}
  /tpus/demo-multislice/env?framework=torch&rank=0: {head: [200, application/json, Age, Cache-Status,
      ETag], body: {PET_NNODES: string, PET_NODE_RANK: string, PET_RDZV_BACKEND: string, PET_MASTER_ADDR: string,
      PET_MASTER_PORT: string, TPU_WORKER_ID: string, TPU_WORKER_HOSTNAMES: string, MEGASCALE_COORDINATOR_ADDRESS: string,
      MEGASCALE_PORT: string, MEGASCALE_NUM_SLICES: string, MEGASCALE_SLICE_ID: string}}
  /whoami?ip=192.0.2.5: {head: [200, application/json, Age, Cache-Status, ETag], body: {name: string,
      zone: string, project: string, slice: number, worker: number, rank: number}}
  /node-pools: {head: [200, application/json, Age, Cache-Status, ETag], body: {node_pool_names: array,
      node_pools: [{name: string, cluster: string, state: string, machine_type: string, allocatable_cpu_per_node: number,
          has_gpu: boolean, allocatable_gpu_per_node: number, static_gpu_count: number, tpu_type: string,
          tpu_topology: string, tpu_chips_per_node: number, node_selector: {cloud.google.com/gke-nodepool: string,
            cloud.google.com/gke-tpu-accelerator: string, cloud.google.com/gke-tpu-topology: string},
          tolerations: [{key: string, operator: string, value: string, effect: string}], instructions: string}],
      unchecked: array}}
  /scopes: {head: [200, application/json, ETag], body: {scopes: [{scope: string, source: string, project: string,
          zone: null, freshness: string, age: number, count: number, error: null}]}}
  /healthz: {head: [200, text/plain, ETag]}
  /readyz: {head: [200, text/plain, ETag]}
  /: {head: [200, text/html, Age, Cache-Status, ETag]}
  /fleet/demo-v4-32: {head: [200, text/html, Age, Cache-Status, ETag]}
  /targets/prometheus?accelerator_type=v2-8: {head: [200, application/json, Age, Cache-Status, ETag],
    body: [{targets: array, labels: {__meta_tpu_name: string, __meta_tpu_worker: string, __meta_tpu_zone: string,
          __meta_tpu_type: string, __meta_tpu_project: string, __meta_tpu_source: string, __meta_tpu_status: string}}]}
  /targets/ansible?accelerator_type=v2-8: {head: [200, application/json, Age, Cache-Status, ETag], body: {
      _meta: {hostvars: {demo-v2-8-w0: {ansible_host: string, tpu_name: string, tpu_worker: number,
            tpu_zone: string, tpu_type: string, tpu_project: string, tpu_source: string, tpu_status: string,
            tpu_labels: {}}}}, status_ready: {hosts: array}, tpu_demo_v2_8: {hosts: array}, type_v2_8: {
        hosts: array}, zone_us_central1_b: {hosts: array}}}
  /targets/ssh-config?accelerator_type=v2-8: {head: [200, text/plain, Age, Cache-Status, ETag]}
  /v1/projects/demo-project/locations/us-central2-b/nodes/demo-v4-32: {head: [200, application/json,
      Age, Cache-Status, ETag], body: {name: string, state: string, health: string, acceleratorType: string,
      tensorflowVersion: string, createTime: string, labels: {env: string, team: string}, networkEndpoints: [
        {ipAddress: string, port: number}]}}
  /v1/projects/demo-project/locations/us-central2-b/nodes/no-such-tpu: {head: [404, application/json,
      Age, Cache-Status, ETag], body: {error: {code: number, message: string, status: string}}}
  /tpus?no_such_parameter=1: {head: [400, application/problem+json, ETag, invalid_request], body: {
      type: string, title: string, status: number, code: string, detail: string}}
  /tpus/demo-v4-33/master: {head: [404, application/problem+json, Age, Cache-Status, ETag, not_found],
    body: {type: string, title: string, status: number, code: string, detail: string, name: string,
      scopes: array, unchecked: array, near_matches: array}}
  /tpus/demo-creating/master: {head: [409, application/problem+json, Age, Cache-Status, ETag, Retry-After,
      not_ready], body: {type: string, title: string, status: number, code: string, detail: string,
      name: string, state: string, health: null, reason: null, generation: string}}
  /tpus/demo-unhealthy/master: {head: [409, application/problem+json, Age, Cache-Status, ETag, Retry-After,
      unhealthy], body: {type: string, title: string, status: number, code: string, detail: string,
      name: string, state: string, health: string, reason: string, generation: string}}
  /tpus/demo-preempted/master: {head: [410, application/problem+json, Age, Cache-Status, ETag, gone],
    body: {type: string, title: string, status: number, code: string, detail: string, name: string,
      state: string, health: null, reason: null, generation: string}}
  /tpus/demo-v4-32/master?generation=other: {head: [409, application/problem+json, Age, Cache-Status,
      ETag, replaced], body: {type: string, title: string, status: number, code: string, detail: string,
      name: string, state: string, generation: string}}
  /tpus/demo-v4-32/hosts?format=json: {head: [200, application/json, Age, Cache-Status, ETag], body: {
      name: string, generation: string, hosts: array, order: string}}
  /tpus/demo-v7x-32/endpoints: {head: [409, application/problem+json, Age, Cache-Status, ETag, unordered],
    body: {type: string, title: string, status: number, code: string, detail: string, name: string,
      project: string, zone: string, generation: string, slices: [{name: string, worker_count: number}],
      hosts: [{endpoint: string, instance: string}]}}
  /events: {head: [200, application/json, Age, Cache-Status, ETag], body: {events: [{id: string, time: string,
          type: string, reason: string, name: string, group: string, source: string, project: string,
          zone: string, namespace: null, accelerator_type: string, chips: number, spot: boolean, labels: {
            team: string}, generation: string, status: string, state: string}], next: string, gaps: [
        {start: string, end: string, reason: string, scopes: array}]}}
  /report: {head: [200, application/json, ETag], body: {since: string, until: string, by: string, groups: [
        {key: string, preemptions: number, ready_chip_hours: number, seconds_in_queue: {count: number,
            mean: null, max: null}, seconds_to_preemption: {count: number, mean: null, max: null}}],
      total: {preemptions: number, ready_chip_hours: number, seconds_in_queue: {count: number, mean: number,
          max: number}, seconds_to_preemption: {count: number, mean: number, max: number}}, gaps: [
        {start: string, end: string, reason: string, scopes: array}]}}
  /history: {head: [200, text/html, ETag]}
  /queue: {head: [200, text/html, Age, Cache-Status, ETag]}
  /pools: {head: [200, text/html, Age, Cache-Status, ETag]}
  /reference: {head: [200, text/html, ETag]}
  /health: {head: [200, text/plain, ETag]}
  /ready: {head: [200, text/plain, ETag]}
  /tpus, with no token: {head: [401, application/problem+json, ETag, unauthenticated], body: {type: string,
      title: string, status: number, code: string, detail: string}}
metrics:
  tpu_discovery_requests_total: [route, status]
  tpu_discovery_request_duration_seconds: [route, status]
  tpu_discovery_refusals_total: [cause]
  tpu_discovery_cache_hits_total: []
  tpu_discovery_cache_misses_total: []
  tpu_discovery_cache_bytes: []
  tpu_discovery_waiters: []
  tpu_discovery_max_waiters: []
  tpu_discovery_preemptions_total: [accelerator_type, zone]
  tpu_discovery_history_failing: []
  tpu_discovery_upstream_calls_total: [scope]
  tpu_discovery_upstream_errors_total: [code, scope]
  tpu_discovery_upstream_duration_seconds: [scope]
  tpu_discovery_copy_failing: []
  tpu_discovery_listing_age_seconds: [scope]
  tpu_discovery_listing_fresh: [scope]
  tpu_discovery_listing_usable: [scope]
  tpu_discovery_tpus: [accelerator_type, status, zone]
  tpu_discovery_chips: [accelerator_type, status, zone]
  tpu_discovery_tpu_maintenance_start_timestamp_seconds: [project, source, tpu, tpu_namespace, uid,
    zone]
  tpu_discovery_tpu_planned_end_timestamp_seconds: [project, source, tpu, tpu_namespace, uid, zone]
  tpu_discovery_tpu_symptoms: []
  tpu_discovery_tpu_unhealthy: [project, source, tpu, tpu_namespace, uid, zone]
  tpu_discovery_queued_resource_dead: [project, queued_resource, state, zone]
emulator:
  POST /emulator/projects/example/locations/us-east5-b/nodes/a: 200
  PUT /emulator/projects/example/locations/us-east5-b/nodes/a: 200
  PATCH /emulator/projects/example/locations/us-east5-b/nodes/a: 200
  POST /emulator/projects/example/locations/us-east5-b/nodes/a:preempt: 200
  DELETE /emulator/projects/example/locations/us-east5-b/nodes/a: 200
  POST /emulator/projects/example/locations/us-east5-b/queuedResources/a: 200
  POST /emulator/projects/example/locations/us-east5-b/queuedResources/a:advance: 200
  PUT /emulator/projects/example/locations/us-east5-b/queuedResources/a: 200
  DELETE /emulator/projects/example/locations/us-east5-b/queuedResources/a: 200
  PUT /emulator/projects/example/locations/us-east5-b/clusters/a/nodePools/a: 200
  DELETE /emulator/projects/example/locations/us-east5-b/clusters/a/nodePools/a: 200
  PUT /emulator/machineTypes/a: 200
  POST /emulator/projects/example/zones/us-east5-b/instances/a: 200
  POST /emulator/projects/example/zones/us-east5-b/instances/a:repair: 200
  POST /emulator/projects/example/zones/us-east5-b/instanceGroupManagers/a: 200
  GET /emulator/projects/example/zones/us-east5-b/instanceGroupManagers/a:instances: 200
  POST /emulator/projects/example/zones/us-east5-b/instanceGroupManagers/a:preempt: 200
  DELETE /emulator/projects/example/zones/us-east5-b/instanceGroupManagers/a: 200
  POST /emulator/paging: 200
  POST /emulator/operation-time: 200
  POST /emulator/stock-out: 200
  POST /emulator/restock: 200
  POST /emulator/fail: 200
  POST /emulator/delay: 200
  POST /emulator/garble: 200
  POST /emulator/unreachable: 200
  POST /emulator/page-size: 200
  POST /emulator/heal: 200
  GET /emulator/calls: 200
