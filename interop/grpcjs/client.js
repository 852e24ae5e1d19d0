// Calls TestService.Unary once, under grpc-js's own retry policy of three attempts,
// and prints the status code. Usage: node client.js HOST:PORT
'use strict';

const path = require('node:path');
const grpc = require('@grpc/grpc-js');
const loader = require('@grpc/proto-loader');

const proto = path.join(__dirname, '../../proto/grpcretry/test/v1/test.proto');
const { TestService } = grpc.loadPackageDefinition(loader.loadSync(proto)).grpcretry.test.v1;

const retryPolicy = {
  maxAttempts: 3,
  initialBackoff: '0.01s',
  maxBackoff: '0.01s',
  backoffMultiplier: 1,
  retryableStatusCodes: ['UNAVAILABLE'],
};
const client = new TestService(process.argv[2], grpc.credentials.createInsecure(), {
  'grpc.service_config': JSON.stringify({ methodConfig: [{ name: [{ service: 'grpcretry.test.v1.TestService' }], retryPolicy }] }),
  'grpc.enable_http_proxy': 0,
});
client.Unary({}, (error) => {
  console.log(grpc.status[error ? error.code : grpc.status.OK]);
  client.close();
});
